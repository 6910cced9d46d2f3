// SPDX-License-Identifier: MIT OR Apache-2.0

//! The JVM's signatures, spelled as a Java programmer would.

/// Turns the signature `Ljava/util/Map;` into the internal name `java/util/Map`.
fn internal_name(signature: &str) -> &str {
    let name = signature.strip_prefix('L');
    name.and_then(|name| name.strip_suffix(';'))
        .unwrap_or(signature)
}

/// The name that `Class.getName` gives. A dot in a signature begins a hidden class's suffix.
fn class_name(internal: &str) -> impl Iterator<Item = char> {
    internal.chars().map(|c| match c {
        '/' => '.',
        '.' => '/',
        c => c,
    })
}

/// A method's name for reports, such as `java.util.HashMap.get(Object)`.
pub fn method(class_signature: &str, name: &str, descriptor: &str) -> String {
    let class: String = class_name(internal_name(class_signature)).collect();
    let mut rest = descriptor.strip_prefix('(').unwrap_or_default();
    let parameters: Vec<_> = std::iter::from_fn(|| parameter(&mut rest)).collect();
    format!("{class}.{name}({})", parameters.join(", "))
}

/// Takes one type from the front of `rest`, and names it without its package.
fn parameter(rest: &mut &str) -> Option<String> {
    let element = rest.trim_start_matches('[');
    let dimensions = rest.len() - element.len();
    let (code, after) = element.split_at_checked(1)?;
    let (name, after) = match code {
        "B" => ("byte", after),
        "C" => ("char", after),
        "D" => ("double", after),
        "F" => ("float", after),
        "I" => ("int", after),
        "J" => ("long", after),
        "S" => ("short", after),
        "Z" => ("boolean", after),
        "L" => {
            let (class, after) = after.split_once(';')?;
            (class.rsplit('/').next()?, after)
        }
        _ => return None,
    };
    *rest = after;
    Some(format!("{name}{}", "[]".repeat(dimensions)))
}

/// Where a source tree keeps a class's file: `java/util/HashMap.java`.
pub fn source_path(class_signature: &str, file: &str) -> String {
    match internal_name(class_signature).rsplit_once('/') {
        Some((package, _)) if !file.contains('/') => format!("{package}/{file}"),
        _ => file.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::{method, source_path};

    #[test]
    fn methods_read_as_in_java() {
        let get = "(Ljava/lang/Object;)Ljava/lang/Object;";
        assert_eq!(
            method("Ljava/util/HashMap;", "get", get),
            "java.util.HashMap.get(Object)"
        );
        assert_eq!(
            method("LLé;", "<init>", "(BCDFIJSZ[[I[Lp/A$B;LL;)V"),
            "Lé.<init>(byte, char, double, float, int, long, short, boolean, int[][], A$B[], L)"
        );
        assert_eq!(
            method("Lp/Outer$Inner.0x7f00;", "run", "()V"),
            "p.Outer$Inner/0x7f00.run()"
        );
    }

    #[test]
    fn a_broken_descriptor_ends_the_list() {
        for descriptor in ["(I", "(I[", "(ILa", "(Ié"] {
            assert_eq!(method("LA;", "f", descriptor), "A.f(int)");
        }
    }

    #[test]
    fn a_source_file_lies_in_its_package() {
        assert_eq!(source_path("Lp/q/A$B.0x7f;", "A.java"), "p/q/A.java");
        assert_eq!(source_path("LA;", "A.java"), "A.java");
        assert_eq!(source_path("Lp/A;", "/src/a.rb"), "/src/a.rb");
    }
}
