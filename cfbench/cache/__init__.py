"""Work that is kept between runs: its keys, its store, and listing and clearing it."""
