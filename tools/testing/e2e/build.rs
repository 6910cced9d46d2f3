// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tells the tests which of their optional inputs are there. A test whose input is missing is
//! marked `#[ignore]` through `cfg_attr`, so that it is reported as ignored and not as passed.

fn main() {
    for (variable, cfg) in [
        ("OXPROF_TEST_DATA", "has_test_data"),
        ("OXPROF_PYTHON", "has_python"),
    ] {
        println!("cargo::rerun-if-env-changed={variable}");
        println!("cargo::rustc-check-cfg=cfg({cfg})");
        if std::env::var_os(variable).is_some_and(|value| !value.is_empty()) {
            println!("cargo::rustc-cfg={cfg}");
        }
    }
}
