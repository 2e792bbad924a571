"""One reader per annotation format. Each module's `find_sources(directory)` returns its `AnnotationSource` list."""
