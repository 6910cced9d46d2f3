// SPDX-License-Identifier: MIT OR Apache-2.0

//! Chooses the name to show where several symbols of an ELF file have the same address.
//!
//! That happens for two reasons. A programmer can give one function several names, such as `write`
//! and `__libc_write`. These are *aliases*, and the one that callers write is shown. Or a compiler
//! or linker finds that different functions have the same instructions, and keeps one copy. These
//! functions are *folded*. Any of them may have been called, so all their names are shown.
//!
//! A symbol table does not say which of the two has happened. So symbols are taken for aliases only
//! if they look as programmers make them, and a doubtful name is shown rather than hidden.
//!
//! Both `oxprof-symbols` and the arcs library use the rule. The arcs library runs inside the
//! profiled program, which is why the rule has a crate that neither allocates nor depends on
//! anything.
//!
//! # Examples
//!
//! ```
//! use oxprof_alias::{Symbol, choose, spell};
//!
//! // The `st_info` of a function with each binding.
//! let (local, global, weak) = (0x02, 0x12, 0x22);
//! let symbol = |name: &'static str, info| Symbol::new(name.as_bytes(), info, 64);
//! let shown = |symbols: &mut [Symbol]| spell(choose(symbols, false)).collect::<Vec<_>>().concat();
//!
//! assert_eq!(shown(&mut [symbol("__libc_write", local), symbol("write", weak)]), b"write");
//! assert_eq!(shown(&mut [symbol("cfree@V1", global), symbol("free@@V1", global)]), b"free");
//! assert_eq!(shown(&mut [symbol("pears", global), symbol("figs", global)]), b"figs | pears");
//! ```

#![no_std]

const STT_NOTYPE: u8 = 0;
const STT_GNU_IFUNC: u8 = 10;
const STB_LOCAL: u8 = 0;
const STB_WEAK: u8 = 2;

/// What stands between the names of folded functions.
pub const SEPARATOR: &str = " | ";
/// The most names that are shown for one address. Only trivial functions have as many twins.
pub const MAX_NAMES: usize = 64;
/// The section by which a file shows that gold has linked it.
pub const GOLD_SECTION: &str = ".note.gnu.gold-version";

/// Returns whether the `.comment` section of a file names a linker that can fold functions. gold
/// can too, but leaves a [`GOLD_SECTION`] instead. GNU ld cannot.
pub fn names_folding_linker(comment: &[u8]) -> bool {
    let mut entries = comment.split(|&byte| byte == 0);
    entries.any(|entry| entry.starts_with(b"Linker: ") || entry.starts_with(b"mold "))
}

/// A symbol that may name a function.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    /// The name, without any version.
    pub name: &'a [u8],
    /// The size in bytes, or 0 if it is unknown.
    pub size: u64,
    /// The symbol is kept only for programs that were linked long ago: its version is not the
    /// default one.
    pub is_obsolete: bool,
    kind: u8,
    binding: u8,
}

impl<'a> Symbol<'a> {
    /// The symbol with this `st_info` and `st_size`. In a full symbol table, `name` may end in
    /// `@@VERSION`, or in `@VERSION` if the symbol is obsolete.
    pub fn new(name: &'a [u8], info: u8, size: u64) -> Self {
        let at = name.iter().position(|&byte| byte == b'@');
        let (name, version) = name.split_at(at.filter(|&at| at > 0).unwrap_or(name.len()));
        Self {
            name,
            size,
            is_obsolete: !version.is_empty() && !version.starts_with(b"@@"),
            kind: info & 0xf,
            binding: info >> 4,
        }
    }

    /// A key by which the best of the symbols at an address sorts first.
    ///
    /// In order of importance, the better symbol has a size, has a type, has fewer leading
    /// underscores, is not obsolete, is not local, is not weak, and has the shorter name.
    pub fn order(&self) -> impl Ord + use<'a> {
        (
            self.size == 0,
            self.kind == STT_NOTYPE,
            self.underscores(),
            self.is_obsolete,
            self.binding == STB_LOCAL,
            self.binding == STB_WEAK,
            self.name.len(),
            self.name,
        )
    }

    fn underscores(&self) -> usize {
        self.name.iter().take_while(|&&byte| byte == b'_').count()
    }

    /// The name without leading underscores, and without the suffix of GCC's own aliases.
    fn stem(&self) -> &'a [u8] {
        let name = &self.name[self.underscores()..];
        name.strip_suffix(b".localalias").unwrap_or(name)
    }

    /// Whether this is just another name for the function of the `better` symbol.
    fn is_alias_of(&self, better: &Self, linker_folds: bool) -> bool {
        let is_label = self.size != better.size || self.size == 0 || self.kind == STT_NOTYPE;
        if is_label || self.is_obsolete || self.kind == STT_GNU_IFUNC {
            return true;
        }
        let (own, other) = (self.stem(), better.stem());
        // C++ and Rust have no use for aliases, and their compilers fold functions by default.
        if matches!(self.name, [b'_', b'Z' | b'R', ..]) {
            return own == other;
        }
        let is_internal = self.underscores() > 0;
        if linker_folds {
            let prefix = own.strip_suffix(other).filter(|_| is_internal);
            return prefix.is_some_and(|prefix| matches!(prefix, [] | [.., b'_'])) || own == other;
        }
        let is_weak = [self.binding, better.binding].contains(&STB_WEAK);
        is_internal || is_weak || own == other || own.strip_suffix(b"64") == Some(other)
    }
}

/// Returns one symbol for each function among `symbols`, which all have the same address. The best
/// comes first. `linker_folds` says whether the file's linker is one that can fold functions.
///
/// The search stops at one symbol more than [`MAX_NAMES`].
pub fn choose<'s, 'a>(symbols: &'s mut [Symbol<'a>], linker_folds: bool) -> &'s [Symbol<'a>] {
    symbols.sort_unstable_by_key(Symbol::order);
    let mut kept = 0;
    for index in 0..symbols.len() {
        let is_known = |better| symbols[index].is_alias_of(better, linker_folds);
        if kept <= MAX_NAMES && !symbols[..kept].iter().any(is_known) {
            symbols.swap(kept, index);
            kept += 1;
        }
    }
    &symbols[..kept]
}

/// The pieces of the name that stands for all of the `chosen` symbols, such as `figs | pears`.
pub fn spell<'a>(chosen: &[Symbol<'a>]) -> impl Iterator<Item = &'a [u8]> + Clone {
    let more = (chosen.len() > MAX_NAMES).then_some(&b"..."[..]);
    let names = chosen.iter().take(MAX_NAMES).map(|symbol| symbol.name);
    let pieces = names.chain(more).flat_map(|it| [SEPARATOR.as_bytes(), it]);
    pieces.skip(1)
}
