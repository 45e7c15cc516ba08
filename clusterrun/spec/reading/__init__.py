"""From a file's text to typed values, with errors that name the file and the line."""
