//! The rules, on a virtual clock. Nothing here sleeps.

mod addresses;
mod circuit;
mod evidence;
mod pods;
mod pools;
mod properties;
mod rig;
