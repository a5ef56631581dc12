"""Tetris in which a move is a whole placement: a piece is turned, moved and dropped."""
