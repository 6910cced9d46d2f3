// SPDX-License-Identifier: GPL-2.0

//! What user space controls: the driver's states, and the file system through which it changes
//! them.
//!
//! The driver has three nested lifetimes. Each is a type, and dropping it undoes all that it set
//! up:
//!
//! | Type | Lives | Owns |
//! |---|---|---|
//! | [`Driver`] | while the module is loaded | the sources and the statistics |
//! | [`session::Session`] | while a stream is open | the worker, event buffer, cookies and tables |
//! | [`run::Run`] | while `enable` is 1 | the sampler, the rings, the hooks and running sources |
//!
//! This is the only layer that reads the [`settings`], and the one that connects the sampler to the
//! worker. [`files`] is oprofilefs.

mod cpus;
mod driver;
pub(crate) mod files;
mod run;
mod session;
mod settings;

pub(crate) use driver::Driver;
