"""`number_count`, `bincount` and `joint_count`, and the keywords that every counting op shares."""
