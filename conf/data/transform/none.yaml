# @package data
transform: null
