"""The ground floor: errors, argument checks, and what differs between the event loops."""
