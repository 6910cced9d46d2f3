// SPDX-License-Identifier: MIT OR Apache-2.0

//! PLT stubs. The truth is where the linker sent each call.

use crate::support::Work;
use oxprof_symbols::{ElfAddress, Image};

fn name_at(image: &Image, address: u64) -> String {
    let symbol = image.symbol(image.segments().offset(ElfAddress(address)).unwrap());
    symbol.map(|it| it.name.to_string()).unwrap_or_default()
}

fn check(work: &Work, context: &str) {
    let mut calls = 0;
    for instruction in work.instructions("whole") {
        let words: Vec<_> = instruction.text.split_whitespace().collect();
        let callee = instruction.label.strip_prefix("own_");
        let (Some(callee), ["call" | "bl", target, label, ..]) = (callee, &words[..]) else {
            continue;
        };
        if label.contains("pc_thunk") {
            continue;
        }
        let target = u64::from_str_radix(target, 16).unwrap();
        for (file, byte) in [("whole", 0), ("stripped", 0), ("stripped", 7)] {
            let name = name_at(&work.image(file), target + byte);
            assert_eq!(name, format!("{callee}@plt"), "{file}, {context}");
        }
        calls += 1;
    }
    assert_eq!(calls, 3, "{context}");
}

#[test]
fn x86_stubs_of_every_linker() {
    let work = Work::new();
    let kinds = [
        "-shared -fpic",
        "-shared -fpic -Wl,-z,now",
        "-shared -fpic -fcf-protection",
        "-no-pie -fno-pic -Wl,-e,own_first library.so",
    ];
    for bits in [64, 32] {
        work.run(&format!(
            "echo 'void first(){{}} void second(){{}} void third(){{}}' |
             gcc -m{bits} -shared -nostdlib -xc - -o library.so"
        ));
        for linker in ["bfd", "lld", "mold"] {
            for kind in kinds {
                let build = format!("gcc -O1 -m{bits} -nostdlib -fuse-ld={linker} calls.c {kind}");
                work.run(&format!("{build} -o whole; {build} -s -o stripped"));
                check(&work, &build);
            }
        }
    }
}

#[test]
fn arm64_stubs_with_and_without_branch_protection() {
    let work = Work::new();
    work.run("aarch64-linux-gnu-as arm64.s -o arm64.o");
    for linker in ["aarch64-linux-gnu-ld", "ld.lld"] {
        for flags in ["", "-z force-bti", "-z force-bti -z pac-plt"] {
            let link = format!("{linker} -shared {flags} arm64.o");
            work.run(&format!("{link} -o whole; {link} -s -o stripped"));
            check(&work, &link);
        }
    }
}

#[test]
fn a_static_program_calls_its_chosen_implementations_through_stubs() {
    let work = Work::new();
    work.run(
        "echo 'unsigned long strlen(const char *); int main(int n, char **v) { return strlen(*v); }' |
         gcc -O1 -static -xc - -o whole",
    );
    let mut code = work.instructions("whole").into_iter();
    let call = code.find(|it| it.label == "main" && it.text.starts_with("call"));
    let target = call
        .unwrap()
        .text
        .split_whitespace()
        .nth(1)
        .unwrap()
        .to_owned();
    let target = u64::from_str_radix(&target, 16).unwrap();
    assert_eq!(name_at(&work.image("whole"), target), "strlen@plt");
}
