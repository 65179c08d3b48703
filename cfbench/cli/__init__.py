"""The command line. `main` lists the commands and says which module defines each of them."""
