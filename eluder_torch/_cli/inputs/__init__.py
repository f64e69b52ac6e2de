"""From flags and files to the library's own objects."""
