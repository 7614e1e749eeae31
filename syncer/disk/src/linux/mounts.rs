//! The kernel's table of mounts, which unlike `stat` cannot hang on a dead one.

use std::{ffi::OsStr, fs, io, os::unix::ffi::OsStrExt, path::PathBuf};

use relayfile_state::files::if_present;

/// Each mount's point and source, after any that it hides. None, where there is no /proc.
pub fn mounts() -> io::Result<Vec<(PathBuf, PathBuf)>> {
    Ok(parse(&if_present(fs::read("/proc/self/mounts"))?.unwrap_or_default()))
}

fn parse(table: &[u8]) -> Vec<(PathBuf, PathBuf)> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|byte| *byte == b' ').map(unescape);
        let source = fields.next()?;
        Some((fields.next()?, source))
    };
    table.split(|byte| *byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, a tab, a line break and a backslash in octal.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsStr::from_bytes(&bytes).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_unescaped() {
        let mounts = super::parse(b"relayfile:7 /w/my\\040\\134files fuse rw 0 0\n");
        assert_eq!(mounts, [("/w/my \\files".into(), "relayfile:7".into())]);
    }
}
