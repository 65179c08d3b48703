"""Getting work done: from the cache where it is there, else by the models, in one process or many."""
