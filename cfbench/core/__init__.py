"""What every other package uses: texts and spans, errors, hashes, files, the cache and the process group."""
