//! A file's content type, by its extension. The table is fixed, so every host gives the same answer.

use crate::repository::split_suffix;

/// Whether the name is that of an image, an archive or the like, which gzip would not shrink.
pub fn is_packed(path: &str) -> bool {
    let kind = of(path);
    !kind.starts_with("text/")
        && !["json", "xml", "tar", "wasm"].iter().any(|it| kind.ends_with(it))
}

pub fn of(path: &str) -> &'static str {
    // The `.json` of a cloned file's stored name says nothing about its bytes.
    let is_cloned =
        path.starts_with("/github/repos/") && path.split('/').nth(5) == Some("contents");
    let path = split_suffix(path).filter(|_| is_cloned).map_or(path, |(real, _)| real);
    let extension = path.rsplit_once('.').map_or("", |(_, extension)| extension);
    match extension.to_ascii_lowercase().as_str() {
        "md" | "markdown" => "text/markdown",
        "ts" => "text/typescript",
        "js" | "mjs" => "text/javascript",
        "htm" | "html" => "text/html",
        "css" => "text/css",
        "csv" => "text/csv",
        "xml" => "text/xml",
        "json" => "application/json",
        "pdf" => "application/pdf",
        "wasm" => "application/wasm",
        "zip" => "application/zip",
        "gz" => "application/gzip",
        "tar" => "application/x-tar",
        "bin" => "application/octet-stream",
        "avif" => "image/avif",
        "gif" => "image/gif",
        "jpeg" | "jpg" => "image/jpeg",
        "png" => "image/png",
        "svg" => "image/svg+xml",
        "webp" => "image/webp",
        "mp3" => "audio/mpeg",
        "mp4" => "video/mp4",
        _ => "text/plain",
    }
}
