//! The rules, on a virtual clock. Nothing here sleeps.

mod addresses;
mod backends;
mod circuit;
mod connections;
mod dials;
mod evidence;
mod forecast;
mod outages;
mod pods;
mod pools;
mod properties;
mod rig;
mod steering;
