"""What several notebooks share. Each folder of notebooks has a link to it."""
