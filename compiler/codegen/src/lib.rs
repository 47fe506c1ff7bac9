//! Turns tensorlift's loop IR into machine code, objects and headers.
