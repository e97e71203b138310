//! Black-box tests through the public verbs API.
