// SPDX-License-Identifier: MIT OR Apache-2.0

//! Runs the recorder on a raw stream instead of the driver, so that its cost can be profiled.
//!
//! `valgrind --tool=callgrind replay RAW OUTPUT` counts its instructions. Files are taken from
//! their paths without a check, so the names are good for nothing else.

use anyhow::{Context, Result};
use oxprof_live::{Lender, Pipeline, Store};
use oxprof_stream::{Record, each_record};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;

#[derive(Default)]
struct Paths(HashMap<u32, String>);

impl Lender for Paths {
    fn open(&self, cookie: u32) -> io::Result<File> {
        File::open(self.0.get(&cookie).ok_or(ErrorKind::NotFound)?)
    }

    fn check(&self, _: u32) -> io::Result<()> {
        Ok(())
    }

    fn release(&self, _: u32) {}
}

/// Not part of the cost: the driver knows the files.
#[inline(never)]
fn find_paths(raw: File) -> Result<Paths> {
    let mut paths = Paths::default();
    each_record(raw, |record| {
        if let Record::Cookie(cookie) = record {
            paths.0.insert(cookie.number, cookie.path.to_string());
        }
        Ok(())
    })?;
    Ok(paths)
}

fn main() -> Result<()> {
    let argument = |index| {
        std::env::args_os()
            .nth(index)
            .context("usage: replay RAW OUTPUT")
    };
    let paths = find_paths(File::open(argument(1)?)?)?;
    let (raw, mut store) = (
        File::open(argument(1)?)?,
        Store::create(argument(2)?.as_ref(), None)?,
    );
    let mut pipeline = Pipeline::new(Arc::new(paths), None);
    while pipeline.pump(&raw, &mut store)? {
        store.tidy(&mut pipeline)?;
    }
    let profile = pipeline.finish(&mut store)?;
    let (profile, bytes) = store.finish(profile)?;
    println!("{} samples in {bytes} bytes", profile.counts.recorded);
    Ok(())
}
