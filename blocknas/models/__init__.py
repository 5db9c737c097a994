"""The model families: `features/` for fixed features, `networks/` for trained ones, and shared `modules/`."""
