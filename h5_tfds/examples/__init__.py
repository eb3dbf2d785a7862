"""Options and metadata in, a schema and a plan out; example numbers in, a block out."""
