// SPDX-License-Identifier: MIT OR Apache-2.0

//! Small crates with and without import cycles.

use std::fs;

/// The cycles of a crate with these files, whose root is `src/lib.rs`.
fn cycles(files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let found = oxprof_cycles::find(&folder.path().join("src/lib.rs")).unwrap();
    found
        .iter()
        .map(|cycle| cycle.modules().join(" "))
        .collect()
}

/// The cycles of a crate in which `a` uses `b`, and `b` has this text.
fn with_b(text: &str) -> Vec<String> {
    cycles(&[
        (
            "src/lib.rs",
            "mod a; mod b; mod c {} pub use a::A as Renamed; use a::*; struct Own;",
        ),
        ("src/a.rs", "use crate::b::B; pub struct A; pub fn f() {}"),
        ("src/b.rs", text),
    ])
}

#[test]
fn every_way_to_name_a_sibling_closes_a_cycle() {
    for text in [
        "use crate::a;",
        "use crate::{c::{self, C}, a::{A as Other}};",
        "use {std::fs, super::a::*};",
        "fn g() { let _ = [self::super::a::f()]; }",
        "struct B { field: crate::a::A }",
        "const N: usize = size_of::<crate::a::A>();",
        "macro_rules! m { () => { $crate::a::f() }; }",
        "mod inner { use super::super::a::A; }",
        "#[cfg(not(test))] mod inner { use crate::a; }",
        "use crate::Renamed;",
        "use crate::f;",
        "use super::*; fn g(_: Renamed) {}",
    ] {
        assert_eq!(with_b(text), ["a b"], "{text}");
    }
}

#[test]
fn comments_strings_tests_and_the_parent_do_not() {
    for text in [
        "// crate::a\n/* /* */ crate::a */ /// [`crate::a::A`]\nstruct B;",
        r##"const TEXT: (char, &str, &str) = ('"', "crate::a::A", r#"" crate::a"#);"##,
        "#[cfg(test)] mod tests { use crate::a::A; }",
        r#"#[cfg(CONFIG_KUNIT = "y")] mod tests;"#,
        "#[kernel::macros::kunit_tests(b)] mod tests { use crate::a::A; }",
        "use other::a::A; pub(crate) fn g(a: A) {}",
        "use super::{Own, c};",
    ] {
        assert_eq!(with_b(text), [""; 0], "{text}");
    }
}

#[test]
fn a_cycle_is_found_inside_a_folder_that_an_attribute_names() {
    let found = cycles(&[
        ("src/lib.rs", r#"#[path = "../arch/mod.rs"] mod arch;"#),
        (
            "arch/mod.rs",
            r#"#[cfg_attr(X, path = "x.rs")] #[cfg_attr(Y, path = "y.rs")] mod native; mod p; mod q;"#,
        ),
        ("arch/x.rs", ""),
        ("arch/y.rs", "use super::p;"),
        ("arch/p.rs", "mod deep;"),
        ("arch/p/deep.rs", "use crate::arch::q::Q;"),
        ("arch/q/mod.rs", "use super::native::N;"),
    ]);
    assert_eq!(found, ["arch::native arch::p arch::q"]);
}
