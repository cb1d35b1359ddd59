"""The ways in which a preloaded library could harm a job. docs/safety.md states the promises."""
