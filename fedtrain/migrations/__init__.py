"""Everything that knows an earlier format of what users have stored."""
