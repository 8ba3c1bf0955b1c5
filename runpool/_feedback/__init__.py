"""Arithmetic that learns from how attempts end. It is handed the time, and knows no engine."""
