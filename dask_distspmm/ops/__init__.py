"""The public functions around the product: preparing, placing, moving, inspecting."""
