//! Reads what a library's headers declare, so that no test needs a list kept by hand.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{Library, run, scratch};

pub const INCLUDES: &str = "#include <ucp/api/ucp.h>\n#include <ucp/api/device/ucp_host.h>\n";

/// The top-level declarations of the library's own headers, without inline functions.
pub struct Declarations(Vec<String>);

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// Splits `text` at each semicolon outside braces, and after each function's body.
fn statements(text: &str) -> Vec<String> {
    let (mut all, mut current, mut depth) = (Vec::new(), String::new(), 0);
    for c in text.chars() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match c {
            ';' if depth == 0 => all.push(std::mem::take(&mut current).trim().to_owned()),
            '}' if depth == 0 && current.trim_start().starts_with("static") => current.clear(),
            _ => current.push(c),
        }
    }
    all
}

fn body(declaration: &str) -> Option<&str> {
    Some(&declaration[declaration.find('{')? + 1..declaration.rfind('}')?])
}

/// The name of a structure's field, which may be an array, a function pointer or a union.
fn field_name(field: &str) -> &str {
    match field.split_once("(*") {
        Some((_, rest)) => words(rest).next(),
        None => words(field.split('[').next().unwrap()).next_back(),
    }
    .unwrap()
}

impl Declarations {
    pub fn of(library: Library, purpose: &str) -> Self {
        let file = scratch(&format!("{purpose}-{library:?}.h"));
        fs::write(&file, INCLUDES).unwrap();
        let expanded = run(library.compiler().arg("-E").arg(file)).out;
        let (mut own, mut inside) = (String::new(), false);
        for line in expanded.lines() {
            if line.starts_with("# ") {
                inside = ["/ucp/", "/ucs/", "/include/ferrux/"]
                    .iter()
                    .any(|part| line.contains(part));
            } else if inside {
                own.extend([line, " "]);
            }
        }
        Self(statements(&own))
    }

    /// Those of functions, and of the types of callbacks.
    pub fn signatures(&self) -> impl Iterator<Item = &str> {
        let all = self.0.iter().map(String::as_str);
        all.filter(|text| text.contains('(') && !text.contains('{'))
    }

    pub fn functions(&self) -> BTreeSet<String> {
        (self
            .signatures()
            .filter(|text| !text.starts_with("typedef")))
        .filter_map(|text| words(text.split('(').next()?).next_back())
        .map(String::from)
        .collect()
    }

    /// A C expression for each enumerator, and for the size and offset of each type and field.
    pub fn facts(&self) -> Vec<String> {
        let mut facts = Vec::new();
        for text in &self.0 {
            let name = match (text.starts_with("typedef"), text.contains('{')) {
                (true, false) if text.contains('(') || text.contains("struct") => continue,
                (true, _) => words(text).next_back().unwrap().to_owned(),
                (false, true) => text[..text.find('{').unwrap()].trim().to_owned(),
                (false, false) => continue,
            };
            if name != "enum" {
                facts.push(format!("sizeof({name})"));
            }
            let Some(body) = body(text) else { continue };
            if words(text).take(2).any(|word| word == "enum") {
                let names = body.split(',').filter_map(|item| words(item).next());
                facts.extend(names.map(String::from));
                continue;
            }
            for field in statements(body) {
                let inner = self::body(&field).map_or(Vec::new(), statements);
                let field = field_name(&field);
                let inner = inner
                    .iter()
                    .map(|inner| format!("{field}.{}", field_name(inner)));
                for path in inner.chain([field.to_owned()]) {
                    facts.push(format!("offsetof({name}, {path})"));
                    facts.push(format!("sizeof((({name}*)0)->{path})"));
                }
            }
        }
        facts
    }
}
