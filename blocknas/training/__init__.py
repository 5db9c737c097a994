"""Subject subsets, the gradient loop with its scheduler, and the ridge solver. Imports only torch and numpy."""
