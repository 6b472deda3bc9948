"""Each move adds an operator or an idiom to a draft. Listing one twice doubles its odds."""

from tests.differential.moves import arithmetic, control, layers, movement

MOVES = (*arithmetic.MOVES, *movement.MOVES, *layers.MOVES, *control.MOVES)
