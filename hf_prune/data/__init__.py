"""Reading files, folders and data sets, and turning their rows into model inputs."""
