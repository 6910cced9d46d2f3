// SPDX-License-Identifier: GPL-2.0

//! The settings that belong to no particular source.
//!
//! `Documentation/ABI/oprofilefs.rst` describes each of them.

use crate::abi::{limit, user_unwind};
use crate::sources::Setting;

const MAX_COOKIES: u64 = 1 << 16;

pub(super) static BUFFER_SIZE: Setting =
    Setting::new(131_072, limit::MIN_BUFFER_WORDS..=limit::MAX_BUFFER_WORDS).transient();
pub(super) static BUFFER_WATERSHED: Setting =
    Setting::new(32_768, 0..=limit::MAX_BUFFER_WORDS).transient();
pub(super) static CPU_BUFFER_SIZE: Setting =
    Setting::new(8192, limit::MIN_RING_UNITS..=limit::MAX_RING_UNITS).transient();
pub(super) static COOKIE_LIMIT: Setting = Setting::new(MAX_COOKIES, 1..=MAX_COOKIES).transient();
pub(super) static BACKTRACE_DEPTH: Setting = Setting::new(0, 0..=limit::MAX_DEPTH);
pub(super) static USER_UNWIND: Setting =
    Setting::new(user_unwind::FRAME_POINTERS, 0..=user_unwind::BOTH).transient();
pub(super) static SYNC_INTERVAL: Setting = Setting::new(250, 1..=10_000);
pub(super) static KEEP_IDLE: Setting = Setting::flag();
pub(super) static SKIP_OWN_STACKS: Setting = Setting::flag().transient();
pub(super) static ARGUMENTS: Setting = Setting::flag();
/// A process ID of the initial PID namespace, or 0 for all processes.
pub(super) static TARGET_PID: Setting = Setting::new(0, 0..=u32::MAX as u64).transient();
pub(super) static TARGET_ON_EXEC: Setting = Setting::flag().transient();
pub(super) static START_DELAY: Setting = Setting::new(0, 0..=limit::MAX_START_DELAY).transient();
