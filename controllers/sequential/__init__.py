"""Methods that follow one line of work. Each file stands alone."""
