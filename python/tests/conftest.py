# torch may need a newer C++ library than the system's, which MLX would load first.
import torch  # noqa: F401
