// SPDX-License-Identifier: GPL-2.0
#define INNER omega_inner
#define OUTER omega_outer
#include "variant.h"
