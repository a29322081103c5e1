mpicoll_extension(text module.cpp number.cpp parser.cpp)
