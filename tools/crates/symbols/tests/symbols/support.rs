// SPDX-License-Identifier: MIT OR Apache-2.0

//! Builds programs, and asks binutils about them.

use oxprof_profile::{File, Location, Profile};
use oxprof_symbols::{FileOffset, Image, Search, Symbol, name_profile};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

/// A directory to build in, which holds the programs in `sources/`.
pub struct Work(tempfile::TempDir);

/// An instruction, according to `objdump`.
#[derive(Clone, Debug)]
pub struct Instruction {
    /// The label above it.
    pub label: String,
    pub address: u64,
    pub offset: u64,
    pub text: String,
}

impl Work {
    pub fn new() -> Self {
        let work = Self(tempfile::tempdir().unwrap());
        let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/symbols/sources");
        for source in fs::read_dir(sources).unwrap().map(Result::unwrap) {
            fs::copy(source.path(), work.0.path().join(source.file_name())).unwrap();
        }
        work
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn run(&self, script: &str) -> String {
        let mut shell = Command::new("bash");
        shell.args(["-ec", script]).current_dir(self.0.path());
        let output = shell.env_remove("DEBUGINFOD_URLS").output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn image(&self, name: &str) -> Image {
        Image::read(&fs::File::open(self.path(name)).unwrap()).unwrap()
    }

    /// Every instruction of `name`, except padding.
    pub fn instructions(&self, name: &str) -> Vec<Instruction> {
        let cross = self.image(name).machine() == object::elf::EM_AARCH64;
        let prefix = if cross { "aarch64-linux-gnu-" } else { "" };
        let listing = self.run(&format!("{prefix}objdump -dF --no-show-raw-insn {name}"));
        let hex = |text: &str| u64::from_str_radix(text.trim(), 16).unwrap();
        let (mut all, mut label, mut distance) = (Vec::new(), String::new(), 0);
        for line in listing.lines() {
            if let Some(heading) = line.strip_suffix("):").filter(|_| line.starts_with('0')) {
                let (address, rest) = heading.split_once(" <").unwrap();
                let (name, offset) = rest.split_once("> (File Offset: 0x").unwrap();
                (label, distance) = (name.into(), hex(address).wrapping_sub(hex(offset)));
            } else if let Some((address, text)) = line.split_once(":\t") {
                let padding = [
                    "nop",
                    "int3",
                    "xchg   %ax,%ax",
                    "(%esi,%eiz,1)",
                    "0x0(%esi)",
                ];
                if !padding.iter().any(|padding| text.contains(padding)) {
                    all.push(Instruction {
                        label: label.clone(),
                        address: hex(address),
                        offset: hex(address).wrapping_sub(distance),
                        text: text.into(),
                    });
                }
            }
        }
        all
    }

    /// The instructions of the functions whose names begin with `own_`.
    pub fn own_instructions(&self, name: &str) -> Vec<Instruction> {
        let mut all = self.instructions(name);
        all.retain(|instruction| instruction.label.starts_with("own_"));
        all.retain(|instruction| !instruction.label.contains(['@', '$']));
        assert!(all.len() > 10, "{name}: {all:?}");
        all
    }

    /// What a recorder would note of `name` now, with a location at each of `code`.
    pub fn profile(&self, name: &str, code: &[Instruction]) -> Profile {
        let (image, mut profile) = (self.image(name), Profile::default());
        let file = profile.files.push(File {
            path: self.path(name).to_str().unwrap().into(),
            build_id: image.build_id().to_vec(),
            stamp: image.stamp(),
            code_sum: image.code_sum(),
            ..File::default()
        });
        for instruction in code {
            let location = Location::new(file, instruction.offset);
            profile.locations.push(location);
        }
        profile
    }

    pub fn search(&self, directory: &str) -> Search {
        Search {
            symbol_dirs: vec![self.path(directory)],
            debuginfod: false,
        }
    }
}

/// The function of each of `code`.
pub fn symbols(image: &Image, code: &[Instruction]) -> Vec<Option<Symbol>> {
    let offsets: Vec<_> = code.iter().map(|it| FileOffset(it.offset)).collect();
    let (symbols, indices) = image.lookup(&offsets);
    // A second search goes through an index, which must agree with the first.
    assert_eq!(image.lookup(&offsets), (symbols.clone(), indices.clone()));
    let symbol = |index: Option<usize>| Some(symbols[index?].clone());
    indices.into_iter().map(symbol).collect()
}

/// The name of each location once `search` has been used, and the warnings.
pub fn named(profile: &Profile, search: &Search) -> (Vec<String>, String) {
    let mut profile = profile.clone();
    name_profile(&mut profile, search);
    let name = |location: &Location| Some(profile.functions[location.function?].name.to_string());
    let names = profile.locations.rows().iter().map(name);
    let names = names.map(Option::unwrap_or_default).collect();
    (names, profile.warnings.join("\n"))
}

pub fn labels(code: &[Instruction]) -> Vec<String> {
    code.iter().map(|it| it.label.clone()).collect()
}
