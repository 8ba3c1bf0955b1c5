"""What users hand in and get back. Plain data, with no event loop in sight."""
