#pragma once

#include <infiniband/mlx5dv.h>

#include "base/status.h"

#define EXPERTD_MLX5_FUNCTIONS(F) \
  F(mlx5dv_devx_alloc_uar)        \
  F(mlx5dv_devx_free_uar)         \
  F(mlx5dv_devx_general_cmd)      \
  F(mlx5dv_devx_obj_create)       \
  F(mlx5dv_devx_obj_destroy)      \
  F(mlx5dv_devx_obj_modify)       \
  F(mlx5dv_devx_query_eqn)        \
  F(mlx5dv_devx_umem_dereg)       \
  F(mlx5dv_devx_umem_reg_ex)      \
  F(mlx5dv_init_obj)              \
  F(mlx5dv_is_supported)

namespace expertd::mlx5 {

/// libmlx5, loaded at run time.
struct Library {
  static absl::StatusOr<const Library*> Load();

#define EXPERTD_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT
  EXPERTD_MLX5_FUNCTIONS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE
};

}  // namespace expertd::mlx5
