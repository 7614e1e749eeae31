//! A process's or thread's `status` in /proc.

use std::{fs, io};

pub struct Status(String);

impl Status {
    /// `process` is an id, or `self`.
    pub fn of(process: &str) -> io::Result<Self> {
        let bytes = fs::read(format!("/proc/{process}/status"))?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn is_zombie(&self) -> bool {
        self.field("State").starts_with('Z')
    }

    /// A mask; empty on a kernel that lacks the field.
    pub fn bits(&self, name: &str) -> u64 {
        u64::from_str_radix(self.field(name), 16).unwrap_or_default()
    }

    fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }
}
