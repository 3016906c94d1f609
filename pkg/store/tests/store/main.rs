//! The store on real SQLite files. What a client sees of it is tested through the endpoint.

mod concurrency;
mod fixture;
mod opening;
mod recovery;
mod upkeep;
