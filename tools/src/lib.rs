//! What the Ferrux tools share. Each tool is a folder in `src/bin`.
