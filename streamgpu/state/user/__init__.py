"""`ctx.state`: what a user's bolt keeps, on the host."""
