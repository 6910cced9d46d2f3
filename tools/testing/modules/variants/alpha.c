// SPDX-License-Identifier: GPL-2.0
#define INNER alpha_inner
#define OUTER alpha_outer
#include "variant.h"
