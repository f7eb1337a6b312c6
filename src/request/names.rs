//! Names that PHP reads as the same.
//!
//! PHP makes a variable's name from a query parameter's or a cookie's by dropping leading spaces,
//! and turning dots, spaces and an open bracket into underscores. It does the same to a header's
//! name, and to its dashes too.

/// Whether an app may read the query parameter or cookie `found` as `name`.
pub fn same_parameter(found: &str, name: &str) -> bool {
    let found = found.trim_start_matches(' ');
    found.bytes().map(fold_variable).eq(name.bytes().map(fold_variable))
}

/// Whether an app may read the header `found` as `name`. Both are in lower case.
pub fn same_header(found: &str, name: &str) -> bool {
    found.len() == name.len() && found.bytes().map(fold_header).eq(name.bytes().map(fold_header))
}

/// Whether a header's name has dashes, and nothing else that an app may read as one.
pub fn is_usual_header(name: &str) -> bool {
    name.bytes().all(|byte| fold_variable(byte) != b'_')
}

fn fold_variable(byte: u8) -> u8 {
    match byte {
        b'.' | b' ' | b'[' => b'_',
        other => other,
    }
}

fn fold_header(byte: u8) -> u8 {
    match byte {
        b'-' => b'_',
        other => fold_variable(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dash_is_folded_in_a_header_and_not_in_a_parameter() {
        for found in ["a_b", "a.b", "a b", "a[b", "  a_b"] {
            assert!(same_parameter(found, "a_b"), "{found}");
        }
        assert!(!same_parameter("a-b", "a_b"));
        for found in ["x-a-b", "x_a_b", "x-a_b", "x.a-b"] {
            assert!(same_header(found, "x-a-b"), "{found}");
        }
        assert!(!same_header("x-a-bc", "x-a-b"));
        assert!(!same_header("x-a+b", "x-a-b"));
    }
}
