//! What crosses between user space and the hns kernel driver.
