"""Lane programs: what one lane computes, in scalars, for any back end."""
