// SPDX-License-Identifier: MIT OR Apache-2.0

//! Turns traces and branch stacks into profiles for the feedback-directed optimisation of GCC and
//! clang, which is known as AutoFDO.
//!
//! A compiler wants to know how often each source line ran, and under which inlined calls.
//! [`convert`] gets there in four steps. `collect` counts by file offset how often the code of one
//! binary ran (`counts`). `dwarf` finds the line and the inlined calls of each address. `source`
//! adds the counts up by line, and `gcov` or `llvm` writes them in the compiler's format.

mod collect;
mod counts;
mod discriminator;
mod dwarf;
mod gcov;
mod llvm;
mod source;

use anyhow::{Context, Result, ensure};
use collect::{Binary, Input};
use counts::{Counts, Coverage};
use dwarf::Function;
use object::elf::{EM_386, EM_AARCH64, EM_X86_64};
use oxprof_profile::{ByteSlice, File};
use oxprof_symbols::{Elf, ElfAddress, Found, Search};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The format of a profile, which depends on the compiler that is to read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// GCC's `-fauto-profile`, with the version of the format: 2 or 3.
    Gcov(u32),
    /// clang's `-fprofile-sample-use`.
    Llvm,
}

/// Makes the profile of the program or library at `path` from the perf.data files `inputs`. Returns
/// the profile's bytes, and warnings.
pub fn convert(
    path: &Path,
    inputs: &[PathBuf],
    format: Format,
    search: &Search,
) -> Result<(Vec<u8>, Vec<String>)> {
    let name = || path.display().to_string();
    let elf = &Elf::open(path).with_context(name)?;
    let mut found = search.find(&File {
        path: std::path::absolute(path)?.as_os_str().as_bytes().into(),
        build_id: elf.build_id().to_vec(),
        ..File::default()
    });
    let mut warnings = std::mem::take(&mut found.warnings);
    check(elf, &found, &warnings).with_context(name)?;

    let (mut counts, mut kinds) = (Counts::default(), Vec::new());
    let binary = Binary { path, elf, search };
    for input in inputs {
        let mut notes = Vec::new();
        let kind = collect::collect(input, &binary, &mut counts, &mut notes);
        kinds.push(kind.with_context(|| input.display().to_string())?);
        let input = input.display();
        warnings.extend(notes.iter().map(|note| format!("{input}: {note}")));
    }
    if kinds.contains(&Input::Trace) && kinds.contains(&Input::Stacks) {
        warnings.push(
            "a trace counts every branch and will outweigh the sampled inputs; \
             to give them a say, sample it with `oxprof inject` first"
                .into(),
        );
    }

    let coverage = Coverage::new(&counts, |offset| elf.segments().address(offset));
    let functions = describe(&found, &coverage, search).with_context(name)?;
    if let Some((percent, name)) = source::left_out(&functions, &coverage).filter(|it| it.0 > 0) {
        warnings.push(format!(
            "{percent}% of the work is in functions such as {name}, which have no first line in \
             the debug information and are left out; give clang -g or -fdebug-info-for-profiling, \
             and with GCC move the work from a lambda or an OpenMP block into a function"
        ));
    }
    let program = source::Program {
        format,
        flow_sensitive: is_flow_sensitive(&found),
        is_call: &|address| is_call(elf, address),
    };
    let source = source::build(&functions, &coverage, &program);
    ensure!(
        source.values().any(|body| body.total > 0),
        "{}: its debug information describes none of the code that ran; build that code with -g",
        name()
    );
    let mut bytes = Vec::new();
    match format {
        Format::Gcov(version) => bytes = gcov::encode(&source, version),
        Format::Llvm => llvm::write(&source, &mut bytes)?,
    }
    Ok((bytes, warnings))
}

/// Refuses a binary from which no profile can be made. `refusals` says why candidates for its debug
/// file were rejected.
fn check(elf: &Elf, found: &Found, refusals: &[String]) -> Result<()> {
    ensure!(
        elf.has_code(),
        "it holds no code; give --binary the file that ran, and --symbol-dir this one's folder"
    );
    ensure!(
        found.dwarf().is_some(),
        "it has no debug information; {}",
        refusals
            .first()
            .map_or("build it with -g, or give --symbol-dir", String::as_str)
    );
    ensure!(
        elf.section(".pseudo_probe").is_none(),
        "it needs a profile of pseudo probes; build it without -fpseudo-probe-for-profiling"
    );
    Ok(())
}

/// Describes the functions that ran, under the names by which compilers look them up.
fn describe(found: &Found, coverage: &Coverage, search: &Search) -> Result<Vec<Function>> {
    let (place, elf) = found.dwarf().context("it has no debug information")?;
    let walk = |dwarf: &gimli::Dwarf<dwarf::Reader<'_>>| dwarf::functions(dwarf, coverage);
    let functions = oxprof_symbols::with_dwarf(place, elf, search, walk);
    let mut functions = functions.context("its debug information cannot be used")?;
    // The symbol table adds two things. GCC gives no linkage name in DWARF to a C++ function that
    // is local to its file, and only the symbol shows that a function is the split-off part of
    // another.
    if let Some(image) = found.image().transpose()? {
        let offset = |function: &Function| image.segments().offset(function.entry);
        let offsets: Vec<_> = functions
            .iter()
            .map(|it| offset(it).unwrap_or_default())
            .collect();
        let (symbols, indices) = image.lookup(&offsets);
        for (function, index) in functions.iter_mut().zip(indices) {
            let scope = &mut function.scopes[0];
            let symbol = index.map(|index| &symbols[index].name);
            // If functions were folded, the symbols do not show which of them this one is.
            let symbol = symbol.filter(|name| oxprof_symbols::folded_names(name).count() == 1);
            function.is_part = symbol.is_some_and(|name| name.contains_str(".part."));
            let symbol = symbol.and_then(|name| name.split_str(".").next());
            if let Some(symbol) =
                symbol.filter(|it| !scope.has_linkage_name && it.starts_with(b"_Z"))
            {
                scope.name = symbol.into();
            }
        }
    }
    Ok(functions)
}

/// Whether the program was built with LLVM's flow-sensitive discriminators, which have a different
/// encoding. LLVM marks such a program with a variable.
fn is_flow_sensitive(found: &Found) -> bool {
    found.binary.iter().chain(&found.debug).any(|(_, elf)| {
        let names = elf.section(".strtab").and_then(|it| elf.blob(it).ok());
        names.is_some_and(|names| names.bytes.contains_str("__llvm_fs_discriminator__"))
    })
}

/// Whether the taken branch at `address` may be a call rather than a plain jump. On machines other
/// than x86 and arm64, every branch may be.
fn is_call(elf: &Elf, address: ElfAddress) -> bool {
    let code = elf.read_loaded(address, 4).unwrap_or_default();
    match (elf.machine(), &code.bytes[..]) {
        (EM_AARCH64, &[_, _, _, high]) => high & 0xfc == 0x94 || high & 0xfe == 0xd6,
        // Any but the short and near forms of JMP and Jcc.
        (EM_386 | EM_X86_64, &[first, ..]) => !matches!(first, 0x0f | 0x70..=0x7f | 0xe9 | 0xeb),
        _ => true,
    }
}
