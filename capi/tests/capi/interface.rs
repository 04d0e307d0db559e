//! The header, the Rust definitions and the exported symbols agree with each other and with UCX.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::abi::{CONSTANTS, LAYOUTS};
use crate::declarations::{Declarations, INCLUDES};
use crate::support::{Library, run, scratch};

/// Macros, which the declarations do not show, with arguments at the edges of their ranges.
fn macro_facts() -> Vec<String> {
    let plain = [
        "UCP_API_MAJOR",
        "UCP_API_MINOR",
        "UCP_API_VERSION",
        "UCP_VERSION(3, 7)",
        "UCP_ENTITY_NAME_MAX",
        "UCP_REMOTE_ADDR_INVALID",
        "UCP_RKEY_INVALID",
        "UCS_CPU_SETSIZE",
        "UCS_MASK(5)",
        "ucp_dt_make_contig(24)",
        "ucp_dt_make_iov()",
        "ucp_dt_make_sgl()",
    ];
    let mut facts: Vec<String> = plain.map(String::from).into();
    for value in [4096, 1, 0, -1, -39, -40, -59, -60, -89, -90, -100, -101] {
        let on_pointers = ["IS_ERR", "IS_PTR", "STATUS"]
            .map(|name| format!("UCS_PTR_{name}(UCS_STATUS_PTR({value}))"));
        let on_codes = ["STATUS_IS_ERR", "IS_LINK_ERROR", "IS_ENDPOINT_ERROR"]
            .map(|name| format!("UCS_{name}({value})"));
        facts.extend(on_pointers.into_iter().chain(on_codes));
    }
    facts
}

/// What each expression is worth under a library's header.
fn evaluate(library: Library, purpose: &str, facts: &[String]) -> Vec<i64> {
    let lines: String = (facts.iter())
        .map(|fact| format!("printf(\"%lld\\n\", (long long)({fact}));\n"))
        .collect();
    let program = scratch(&format!("{purpose}-{library:?}.c"));
    fs::write(
        &program,
        format!("{INCLUDES}int main(void) {{\n{lines}}}\n"),
    )
    .unwrap();
    let printed = run(&mut Command::new(library.build(&program))).out;
    let values: Vec<i64> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(values.len(), facts.len());
    values
}

fn assert_same(facts: &[String], expected: &[i64], found: &[i64]) {
    let wrong: Vec<_> = (facts.iter().zip(expected.iter().zip(found)))
        .filter(|(_, (expected, found))| expected != found)
        .collect();
    assert!(wrong.is_empty(), "(fact, (expected, found)): {wrong:#?}");
}

fn check_rust_against(library: Library) {
    let constants = CONSTANTS
        .iter()
        .map(|&(name, value)| (name.to_owned(), value as i64));
    let layouts = LAYOUTS
        .iter()
        .map(|&(fact, value)| (fact.to_owned(), value as i64));
    let (facts, ours): (Vec<_>, Vec<_>) = constants.chain(layouts).unzip();
    assert_same(&facts, &evaluate(library, "rust", &facts), &ours);
}

fn exported() -> BTreeSet<String> {
    let mut nm = Command::new("nm");
    nm.args(["--dynamic", "--defined-only", "--format=just-symbols"]);
    run(nm.arg(Library::Ferrux.file()))
        .out
        .lines()
        .map(String::from)
        .collect()
}

/// UCX's header also shows types of its own settings parser, which no UCP call uses.
fn is_ucx_internal(fact: &str) -> bool {
    let fact = fact.to_ascii_lowercase();
    let parts = [
        "ucs_async_mode",
        "ternary",
        "on_off",
        "ucs_handle_error",
        "allow_list",
        "names_array",
        "ucs_mem_flag",
    ];
    let names = [
        "no",
        "yes",
        "try",
        "auto",
        "config_off",
        "config_on",
        "config_auto",
    ];
    parts.iter().any(|part| fact.contains(part))
        || fact
            .strip_prefix("ucs_")
            .is_some_and(|name| names.contains(&name))
}

#[test]
fn rust_definitions_match_our_header() {
    check_rust_against(Library::Ferrux);
}

#[test]
fn exactly_the_declared_functions_are_exported() {
    assert_eq!(
        exported(),
        Declarations::of(Library::Ferrux, "exports").functions()
    );
}

#[test]
fn the_library_has_its_soname_and_needs_no_ucx() {
    let dynamic = run(Command::new("readelf")
        .arg("-d")
        .arg(Library::Ferrux.file()))
    .out;
    let names: Vec<_> = dynamic
        .lines()
        .filter(|line| line.contains("[libuc"))
        .collect();
    assert!(
        matches!(names[..], [line] if line.contains("SONAME") && line.ends_with("[libucp.so.0]"))
    );
}

#[test]
fn the_header_is_strict_c() {
    let file = scratch("strict.c");
    fs::write(&file, INCLUDES).unwrap();
    for standard in ["-std=c99", "-std=c17"] {
        let flags = [
            standard,
            "-pedantic",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-fsyntax-only",
        ];
        run(Library::Ferrux.compiler().args(flags).arg(&file));
    }
}

with_ucx! {
    fn rust_definitions_match_ucx() {
        check_rust_against(Library::Ucx);
    }

    fn our_header_has_every_size_offset_and_constant_of_ucx() {
        let mut facts = Declarations::of(Library::Ucx, "facts").facts();
        facts.retain(|fact| !is_ucx_internal(fact));
        assert!(facts.len() > 700, "only {} facts were found", facts.len());
        facts.extend(macro_facts());
        let [theirs, ours] =
            [Library::Ucx, Library::Ferrux].map(|library| evaluate(library, "facts", &facts));
        assert_same(&facts, &theirs, &ours);
    }

    /// A compiler rejects a second declaration unless its type is the same.
    fn our_header_has_every_signature_of_ucx() {
        let theirs = Declarations::of(Library::Ucx, "signatures");
        let again: String = theirs.signatures().map(|text| format!("{text};\n")).collect();
        let file = scratch("signatures.c");
        fs::write(&file, format!("{INCLUDES}{again}")).unwrap();
        run(Library::Ferrux.compiler().args(["-Werror", "-fsyntax-only"]).arg(file));
    }

    fn every_function_of_ucx_is_exported() {
        let mut expected = Declarations::of(Library::Ucx, "exports").functions();
        expected.extend(["ucs_log_dispatch", "ferrux_version"].map(String::from));
        assert_eq!(exported(), expected);
    }
}
