"""Settings groups, configuration files and plugin references."""
