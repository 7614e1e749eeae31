//! The machines that sandboxes really are: kernels and file systems that lack things, images,
//! resumes, and the networks in front of them.

mod access;
mod front;
mod gaps;
mod images;
mod lacks;
mod networks;
mod resumes;
