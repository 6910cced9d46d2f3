// SPDX-License-Identifier: MIT OR Apache-2.0

//! Functions in files of every layout.

use crate::support::{Work, labels, symbols};
use oxprof_profile::{ByteSlice, FileId};
use oxprof_symbols::{
    ElfAddress, FileOffset, Image, Namer, Search, demangle, hex, own_vdso, vdso_32,
};
use std::collections::BTreeMap;

const LAYOUTS: [&str; 7] = [
    "-pie -fpie",
    "-no-pie",
    "-static",
    "-shared -fpic",
    "-no-pie -Wl,--section-start=far_code=0x1800000",
    "-m32 -nostdlib -Wl,-e,main -no-pie",
    "-m32 -nostdlib -shared -fpic",
];

fn check_names(work: &Work, name: &str, context: &str) {
    let (image, code) = (work.image(name), work.own_instructions(name));
    let names = symbols(&image, &code).into_iter();
    let names: Vec<_> = names.map(|it| it.unwrap().name.to_string()).collect();
    assert_eq!(names, labels(&code), "{context}");
    for instruction in &code {
        let (offset, address) = (
            FileOffset(instruction.offset),
            ElfAddress(instruction.address),
        );
        assert_eq!(image.segments().address(offset), Some(address), "{context}");
        assert_eq!(image.segments().offset(address), Some(offset), "{context}");
    }
}

/// Each function is one row that starts where it did, under its own name or none.
fn check_stripped(work: &Work, stripped: &str, context: &str) -> usize {
    let code = work.own_instructions("program");
    let (mut starts, mut named) = (BTreeMap::new(), 0);
    for (instruction, symbol) in code.iter().zip(symbols(&work.image(stripped), &code)) {
        let symbol = symbol.unwrap_or_else(|| panic!("{context}: {instruction:?}"));
        let start = *starts
            .entry(&instruction.label)
            .or_insert(instruction.offset);
        assert_eq!(symbol.start.0, start, "{context}: {instruction:?}");
        assert!(
            symbol.name.is_empty() || symbol.name == instruction.label,
            "{context}"
        );
        named += usize::from(!symbol.name.is_empty());
    }
    assert!(named < code.len(), "{context}");
    named
}

#[test]
fn every_linker_and_layout_whole_and_stripped() {
    let work = Work::new();
    for linker in ["bfd", "lld", "mold"] {
        for layout in LAYOUTS {
            let flags = format!("-fuse-ld={linker} {layout}");
            work.run(&format!("gcc -O1 -DSEED=1 {flags} program.c -o program"));
            check_names(&work, "program", &flags);
            let segments = work.image("program").segments().clone();
            let code = segments.iter().filter(|it| it.executable).count();
            assert!(code == 2 || !layout.contains("far_code"), "{flags}");

            work.run(&format!(
                "gcc -O1 -DSEED=1 {flags} -s program.c -o stripped"
            ));
            let exported = check_stripped(&work, "stripped", &flags);
            assert_eq!(exported > 0, layout.contains("-shared"), "{flags}");
        }
    }
}

#[test]
fn a_file_without_section_headers_keeps_its_exports_and_bounds() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 -shared -fpic program.c -o program");
    let mut bytes = std::fs::read(work.path("program")).unwrap();
    bytes[0x28..0x30].fill(0);
    bytes[0x3c..0x40].fill(0);
    std::fs::write(work.path("bare"), bytes).unwrap();
    assert!(check_stripped(&work, "bare", "no sections") > 0);
    let notes = work.run("readelf -n program");
    assert!(notes.contains(&format!(
        "Build ID: {}\n",
        hex(work.image("bare").build_id())
    )));
}

#[test]
fn arm64_mapping_symbols_are_not_functions() {
    let work = Work::new();
    work.run("aarch64-linux-gnu-as arm64.s -o arm64.o");
    for linker in ["aarch64-linux-gnu-ld", "ld.lld"] {
        work.run(&format!("{linker} -shared arm64.o -o program"));
        check_names(&work, "program", linker);
    }
}

#[test]
fn aliases_labels_and_gaps() {
    let work = Work::new();
    work.run("gcc -shared -nostdlib labels.S -o whole; strip whole -o stripped");
    let code = work.instructions("whole");
    let whole = [
        "plain", "-", "sizeless", "", "-", "framed", "-", "outer", "nested",
    ];
    let stripped = ["plain", "-", "-", "", "-", "framed", "-", "-", "-"];
    assert_eq!(code.len(), 12);
    for (file, expected) in [("whole", whole), ("stripped", stripped)] {
        let image = work.image(file);
        for (instruction, symbol) in code.iter().zip(symbols(&image, &code)) {
            assert_eq!(symbol, image.symbol(FileOffset(instruction.offset)));
            let number: usize = instruction.text.split("$0x").nth(1).unwrap()[..1]
                .parse()
                .unwrap();
            let name = symbol.map_or("-".into(), |symbol| symbol.name.to_string());
            assert_eq!(name, expected[number - 1], "{file}: {instruction:?}");
        }
    }
}

/// The name that `image` gives to the address of each function in a list from `nm`, by the
/// function's own name.
fn shown(image: &Image, list: &str) -> BTreeMap<String, String> {
    let functions = list.lines().filter_map(|line| {
        let [address, "T" | "t" | "W", name] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let address = ElfAddress(u64::from_str_radix(address, 16).unwrap());
        let symbol = image.symbol(image.segments().offset(address)?)?;
        Some((name.to_owned(), symbol.name.to_string()))
    });
    functions.collect()
}

#[test]
fn both_vdsos_have_the_names_that_nm_finds() {
    let work = Work::new();
    for (vdso, format) in [(own_vdso(), "elf64-x86-64"), (vdso_32(), "elf32-i386")] {
        std::fs::write(work.path("vdso"), vdso.unwrap()).unwrap();
        assert!(work.run("objdump -f vdso").contains(format));
        let list = work.run("nm -D --without-symbol-versions vdso");
        let names = shown(&work.image("vdso"), &list);
        assert!(names["__vdso_clock_gettime"].ends_with("clock_gettime"));
        assert!(names.iter().all(|(own, shown)| own.ends_with(shown)));
    }
}

#[test]
fn the_c_library_has_the_names_that_people_write() {
    let work = Work::new();
    work.run(
        "cp $(gcc -print-file-name=libc.so.6) shared
         gcc -static -DSEED=1 program.c -Wl,-u,puts,-u,fopen,-u,strtol,-u,open -o static",
    );
    let search = Search::default();
    let found = search.find_symbols(&work.profile("shared", &[]).files[FileId(0)]);
    let with_debug_file = found.image().unwrap().unwrap();
    assert!(!with_debug_file.is_stripped(), "install libc6-dbg");
    let exports = "nm -D --without-symbol-versions shared";
    for (image, list) in [
        (work.image("shared"), exports),
        (with_debug_file, exports),
        (work.image("static"), "nm static"),
    ] {
        let names = shown(&image, &work.run(list));
        for name in "free malloc realloc write read open puts fopen strtol mmap".split(' ') {
            assert_eq!(names[name], name, "{list}");
        }
    }
}

#[test]
fn folded_functions_have_all_their_names() {
    let work = Work::new();
    let twins = ["pears", "figs", "_hidden_twin", "weak_twin"];
    for linker in ["lld", "mold", "gold"] {
        work.run(&format!(
            "gcc -O1 -ffunction-sections -fuse-ld={linker} -Wl,--icf=all twins.c -o program"
        ));
        let names = shown(&work.image("program"), &work.run("nm program"));
        for twin in twins {
            assert_eq!(
                names[twin], "figs | pears | weak_twin | _hidden_twin",
                "{linker}"
            );
        }
        assert_eq!(names["__libc_pears"], names["pears"]);
    }
    // GCC folds static functions by itself.
    work.run("g++ -O2 -DBY_COMPILER -fuse-ld=bfd -x c++ twins.c -o program");
    let names = shown(&work.image("program"), &work.run("nm program"));
    let text = demangle(names["_ZL5pearsv"].as_bytes());
    assert_eq!(text.as_bstr(), "figs() | pears()");
}

#[test]
fn a_snapshot_outlives_its_file_and_batches_share_functions() {
    let work = Work::new();
    work.run("gcc -O1 -DSEED=1 program.c -o program");
    let code = work.own_instructions("program");
    let (image, mut profile) = (work.image("program"), work.profile("program", &code));
    work.run(": > program");
    let (mut namer, ids) = (Namer::default(), profile.locations.iter());
    let ids: Vec<_> = ids.map(|(id, _)| id).rev().collect();
    for batch in ids.chunks(3) {
        namer.name(&mut profile, &image, batch);
    }
    assert_eq!(profile.functions.len(), 4);
    for (location, instruction) in profile.locations.rows().iter().zip(&code) {
        assert_eq!(
            profile.functions[location.function.unwrap()].name,
            instruction.label
        );
    }
}

#[test]
fn demangled_names_are_those_of_binutils_and_rustc() {
    let work = Work::new();
    let text = |name: &str| String::from_utf8(demangle(name.as_bytes()).into_owned()).unwrap();
    for name in [
        "_Z1fi",
        "_Z1fd",
        "_Z1f1AIiJEE",
        "_ZNK2ns3Map3getERKS0_",
        "_Z3maxIlET_S0_S0_",
        "_ZThn16_N1A1fEv",
        "_ZN4llvm12hash_combineIJNS_14MachineOperand18MachineOperandTypeEjlEEENS_9hash_codeEDpRKT_",
        "_ZNSt5dequeIiSaIiEE16_M_push_back_auxIJEEEvDpOT_",
        "_Z1fIJRA4_KcPFviEiEEvDpOT_",
        "main",
        "_Z",
    ] {
        assert_eq!(text(name), work.run(&format!("c++filt {name}")).trim_end());
    }
    assert_eq!(text("_Z1fi@plt"), "f(int)@plt");
    assert_eq!(text("_Z1fi.cold"), "f(int) [clone .cold]");
    assert_eq!(
        text("_ZN4core3fmt5write17h0123456789abcdefE"),
        "core::fmt::write"
    );
    assert_eq!(text("_RNvNtCs1234_7mycrate3foo3bar"), "mycrate::foo::bar");
}

#[test]
fn the_functions_of_llvm_have_the_names_that_a_peer_gives_them() {
    let work = Work::new();
    let list = "nm -D --defined-only --without-symbol-versions /usr/lib/*/libLLVM-19.so";
    let names = work.run(&format!(
        "{list} | awk '/ [TW] _Z/ {{ print $3 }}' | tee names"
    ));
    let [gnu, llvm] = ["c++filt", "llvm-cxxfilt-19"].map(|it| work.run(&format!("{it} <names")));
    let compact = |text: &[u8]| text.replace(" ", "");
    let peers = gnu.lines().zip(llvm.lines());
    let differing = names.lines().zip(peers).filter_map(|(name, (gnu, llvm))| {
        let ours = demangle(name.as_bytes());
        let agrees = |peer: &str| compact(peer.as_bytes()) == compact(&ours);
        (!agrees(gnu) && !agrees(llvm)).then(|| format!("{name}\n {}\n {gnu}", ours.as_bstr()))
    });
    let (differing, all) = (Vec::from_iter(differing), names.lines().count());
    println!("{} of {all} differ", differing.len());
    assert!(
        all > 20_000 && differing.len() < all / 1000,
        "{}",
        differing.join("\n")
    );
}

#[test]
fn a_name_that_would_explode_is_left_alone() {
    let mut doubling = "_Z1f1AIiiE".to_owned();
    for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXY".chars() {
        doubling += &format!("S_IS{digit}_S{digit}_E");
    }
    let deep = format!("_Z1f{}i", "P".repeat(100_000));
    // Each expansion of the pack holds ten of the next.
    let packs = format!(
        "_Z1fIJiiiiiiiiiiEEv{}i{}",
        "Dp1AIT_".repeat(20),
        "E".repeat(20)
    );
    assert!(demangle(packs.as_bytes()).ends_with(b"(...)"));
    let is_left = |name: String| *demangle(name.as_bytes()) == *name.as_bytes();
    // The stack of a main thread, which an unoptimised build needs.
    let thread = std::thread::Builder::new().stack_size(8 << 20);
    let thread = thread.spawn(move || [doubling, deep].map(is_left)).unwrap();
    assert_eq!(thread.join().unwrap(), [true; 2]);
}
