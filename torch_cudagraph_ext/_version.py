"""The one place that holds the version. The build reads it too."""

__version__ = "0.1.0"
